"""The search: drawing calls, judging cases, and turning failures into findings."""
