"""The renderers of a report: terminal, Markdown, JUnit XML and HTML."""
