"""What earlier releases stored, in today's terms. Nothing else knows of them."""
