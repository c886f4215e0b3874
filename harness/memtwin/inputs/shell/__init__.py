"""Works out which commands a bash script would start, and with which words. It starts none, and writes no file."""
