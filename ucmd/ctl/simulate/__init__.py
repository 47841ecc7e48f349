"""`ucmctl simulate`: what hit ratio a trace gets, for each capacity and policy."""
