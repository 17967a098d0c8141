"""When ranks worked, and when communication held them."""
