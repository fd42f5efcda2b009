"""Tables, plots and a page from run folders. Nothing here loads torch."""

from cltoolkit.reporting.report import Report, read_report, write_report

__all__ = ["Report", "read_report", "write_report"]
