"""Results as HTML: a report, and the site."""
