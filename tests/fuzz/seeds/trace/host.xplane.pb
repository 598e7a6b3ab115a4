
4	/host:CPU"dense"MatMul"Z"Z