"""Many runs on real servers and processes, with a fault every few seconds."""
