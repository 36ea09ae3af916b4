"""What `danaus ps` knows: it finds running programs, questions them, and draws the answers."""
