"""What a run made, summed up for the terminal and for report.html."""
