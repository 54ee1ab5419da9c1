"""Making an edit: recipes, their steps, and what the steps share."""
