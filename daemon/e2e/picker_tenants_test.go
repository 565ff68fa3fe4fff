package e2e

import (
	"net/http"
	"testing"
)

func TestPickerShowsNoOtherTenantAnIsolatedJob(t *testing.T) {
	inBothModes(t, func(t *testing.T, cheap bool) {
		d := frontTeams(t, picking+isolating, startEngine(t, omni("demo")).URL)
		behindGateway(t, d, cheap)
		create := func(tenant string) answer {
			const form = "--b\r\nContent-Disposition: form-data; name=\"prompt\"\r\n\r\na cat\r\n--b--\r\n"
			return d.Post("/v1/videos", form, keyOf(tenant, "Content-Type", "multipart/form-data; boundary=b")...)
		}
		made := create("product")
		wantStatus(t, create("batch"), http.StatusOK)
		var list struct{ Data []struct{ ID string } }
		if want(t, d.Do(http.MethodGet, d.URL+"/v1/videos", "", batch...), http.StatusOK).Decode(&list); len(list.Data) != 1 {
			t.Errorf("a tenant with one job sees %v", list.Data)
		}
		if cheap {
			wantRefusal(t, made, http.StatusInternalServerError, "response_body_mode")
		} else {
			wantStatus(t, made, http.StatusOK)
		}

		// A stored response is known by its signed id, in either mode.
		path := "/v1/responses/" + storeResponse(t, d, product)
		wantStatus(t, d.Do(http.MethodGet, d.URL+path, "", product...), http.StatusOK)
		wantStatus(t, d.Do(http.MethodGet, d.URL+path, "", batch...), http.StatusNotFound)
	})
}
