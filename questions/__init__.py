"""Text in and out: question files, catalog downloads, templates and the reply parser."""
