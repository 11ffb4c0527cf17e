"""The two papers' tables and our own studies, as declarations, and what runs them."""
