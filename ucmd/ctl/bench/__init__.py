"""`ucmctl bench`. docs/performance.md gives the method."""
