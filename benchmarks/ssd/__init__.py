"""The SSD tier and warm restart. Files go under $TMPDIR, which chooses the drive."""
