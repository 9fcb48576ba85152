"""Reading a case: its findings, the reader's marks, the case assessment, and sign-offs."""
