"""What commands show: progress, plans and timelines."""
