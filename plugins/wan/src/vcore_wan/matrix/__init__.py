"""Matrix-Game 2.0: a Wan without text, whose frames follow a keyboard and a mouse."""
