"""What is stored: results, findings, run folders and ledgers."""
