package statuspage

import (
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"testing"
)

func TestPolicyAdmitsExactlyThePagesOwnCode(t *testing.T) {
	response := httptest.NewRecorder()
	Handler().ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/", nil))
	page, policy := response.Body.String(), response.Header().Get("Content-Security-Policy")
	blocks := regexp.MustCompile(`(?s)<(script|style)>(.+?)</(?:script|style)>`).FindAllStringSubmatch(page, -1)
	if len(blocks) != 2 || strings.Contains(page, "://") {
		t.Fatalf("%d inline blocks; names another host: %v", len(blocks), strings.Contains(page, "://"))
	}
	for _, block := range blocks {
		if !strings.Contains(policy, block[1]+"-src "+digest(block[2])) {
			t.Errorf("the policy would block the page's %s: %s", block[1], policy)
		}
	}
}
