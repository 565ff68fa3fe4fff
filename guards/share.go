package guards

// ShareOf is how many places a share of a limit comes to, which is at least one. A share of zero is the whole.
func ShareOf(limit int, share float64) int {
	if share <= 0 {
		return limit
	}
	// 0.29 × 100 falls just short of 29.
	return min(max(int(share*float64(limit)+1e-9), 1), limit)
}
