"""Full-height views and dialogs that the pages open."""
