"""The hashes that documents are compared by: exact ones, word n-grams and MinHash signatures."""
