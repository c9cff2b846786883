"""What any part of kgen may use: sizes, argument checks and JSON."""
