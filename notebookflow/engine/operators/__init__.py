"""One operator for each kind of stage: a batch in, a batch out."""
