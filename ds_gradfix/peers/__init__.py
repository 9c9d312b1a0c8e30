"""How ranks check and reach one another, beside the job's own collectives. Knows torch alone."""
