"""The picture of a hang: who waits for whom, in which call, with alike ranks folded together."""
