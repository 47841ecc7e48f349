"""The DRAM arena, and the files and memory behind it."""
