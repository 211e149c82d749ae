"""What is measured. Each probe runs in a fresh process and returns `shape.Figures`."""
