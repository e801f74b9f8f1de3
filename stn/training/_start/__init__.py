"""What a run takes from its data before its first step."""
