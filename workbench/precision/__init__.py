"""Which number format each weight has: a policy, and the search for the smallest one that is still right."""
