"""What compiled code needs in order to run: the linker, the threads and the memory for results."""
