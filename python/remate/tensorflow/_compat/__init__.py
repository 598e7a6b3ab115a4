"""What depends on the frameworks' private interfaces, or on the process."""
