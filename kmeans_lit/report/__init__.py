"""What people read: terminal tables, plots and the sweep's page."""
