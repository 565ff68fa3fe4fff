package health

// A Status says whether an endpoint may take a request now, and if not, why.
type Status uint32

// The statuses, from best to worst. Where several apply, the worst is given.
const (
	// Ready takes any request.
	Ready Status = iota
	// TrialDue was ejected or backing off, and its cooldown is over. One request may claim the trial.
	TrialDue
	// BackingOff has answered several requests in a row with errors that other endpoints did not give.
	BackingOff
	// Ejected has failed several requests in a row through its own fault.
	Ejected
	// Stalled has produced nothing while requests waited.
	Stalled
	// Down has failed its probes, or has not yet been reached.
	Down
	// Drained was closed by the operator, or has left the fleet.
	Drained
)

var statusNames = [...]string{"ready", "trial due", "backing off", "ejected", "stalled", "down", "drained"}

func (s Status) String() string { return statusNames[s] }

// LastResort reports whether the endpoint should get only the requests for which no other is Ready.
func (s Status) LastResort() bool { return s >= TrialDue && s <= Ejected }

// Usable reports whether the endpoint is Ready or a last resort.
func (s Status) Usable() bool { return s <= Ejected }

// A Report is an endpoint's health as operators see it.
type Report struct {
	// Status is what it would be without a drain.
	Status Status
	// Stalled stays set while a stalled endpoint is due for a trial.
	Stalled bool
	// Failures counts the attempts that failed with a server's error.
	Failures uint64
	// FailedRecently is set for some seconds after each of those.
	FailedRecently bool
	// Cause describes the latest failure, or the errors that it is backing off from.
	Cause string
}
