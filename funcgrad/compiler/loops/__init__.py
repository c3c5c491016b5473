"""Graph passes for loops that index and branch: each access goes straight to its array, and adjoints get stacks."""
