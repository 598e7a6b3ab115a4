"""Turns a traced function into a sized graph, and the graph's plan into a function that runs."""
