package scheduler

import (
	"testing"
	"time"
)

func TestEventsRefuteTextOnlyWithoutMedia(t *testing.T) {
	for _, media := range []bool{false, true} {
		withFleet(t, 1, Options{}, func(f *fixture) {
			f.endpoints[0].Tokens().Follow(true)
			req := f.fresh(4000)
			req.TokenIDs, req.HasMedia = make([]uint32, 4000), media
			f.serve(req)
			time.Sleep(2 * hintLifetime)
			if got := f.serve(req).PredictedTokens; (got > 3000) != media {
				t.Errorf("with media %v and no block announced, %d tokens are predicted", media, got)
			}
		})
	}
}
