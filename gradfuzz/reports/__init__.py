"""What people read: findings as text and as scripts, and the reports of a whole run."""
