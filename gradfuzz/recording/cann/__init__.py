"""Reading CANN's own test cases, ATK's and TTK's, as calls. Nothing in them is ever executed."""
