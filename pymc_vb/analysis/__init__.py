"""Results computed from a stored run: verdict, modes, evidence and extension."""
