package edge

import (
	"testing"

	"warmpath/guards/quota"
)

func TestRefusedCopiesKeepOutNoOtherTenant(t *testing.T) {
	server := new(Server)
	server.SetLimits(Limits{BodyBytes: 1 << 20, BufferedBytes: 4 << 20, Shared: true})
	content := make([]byte, 256<<10)
	upload := func(tenant *quota.Holdings) *Body {
		body := server.NewBody()
		if body.Expect(-1, tenant) != nil || body.Append(content) != nil {
			return nil
		}
		return &body
	}
	var flooder, other quota.Holdings
	var bodies []*Body
	for body := upload(&flooder); body != nil; body = upload(&flooder) {
		bodies = append(bodies, body)
	}
	// Each body stays until the client has read its refusal.
	for _, body := range bodies {
		if body.HoldCopies(len(content)) == nil {
			t.Error("a copy took the tenant past its share")
		}
	}
	if upload(&other) == nil {
		t.Errorf("another tenant is refused, while the first holds %d bytes", flooder.Bytes.Load())
	}
	for _, body := range bodies {
		body.Free()
	}
	if held := flooder.Bytes.Load(); held != 0 {
		t.Errorf("%d bytes are left", held)
	}
}
