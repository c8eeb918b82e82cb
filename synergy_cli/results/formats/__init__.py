"""Output formats. Each module defines one `OutputFormat`, with its writer and its reader."""
