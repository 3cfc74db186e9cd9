"""From a call to its answer: checks the arrays, finds or makes the plan for them, and runs it."""
