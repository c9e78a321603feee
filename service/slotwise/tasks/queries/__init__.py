"""Reading tasks for a caller: finding, showing, explaining, watching and following them."""
