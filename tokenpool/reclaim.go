package tokenpool

// surgeBytes is the smallest backlog whose end is worth returning memory for.
const surgeBytes = 256 << 10

// reclaimer decides when native memory goes back to the system. glibc keeps what is freed, so the
// process would stay as large as its worst backlog, and keep each tokenizer that a request outlived.
// Steady traffic is left alone, since it would only fault the same pages in again.
type reclaimer struct {
	// surge is the largest backlog since memory was last returned, and closed the count of closed tokenizers then.
	surge, closed int
}

// due takes the largest backlog since its last call, and how many tokenizers were ever closed.
func (r *reclaimer) due(backlog, closed int) bool {
	r.surge = max(r.surge, backlog)
	if closed == r.closed && (r.surge < surgeBytes || backlog > r.surge/4) {
		return false
	}
	r.surge, r.closed = backlog, closed
	return true
}
