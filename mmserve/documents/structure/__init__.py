"""What ties a document together: joined blocks, heading levels and links. None of it is stored."""
