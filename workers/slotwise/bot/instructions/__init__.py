"""Taking the farm's instructions about running attempts, and obeying them."""
