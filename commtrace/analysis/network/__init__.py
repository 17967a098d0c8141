"""How long a call would take on a network, from measurements of it and the algorithms' formulas."""
