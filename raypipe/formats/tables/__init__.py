"""What the formats with named columns share: choosing the columns, and turning their values into samples."""
