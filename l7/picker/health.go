package picker

import (
	"context"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"warmpath/l7/router"
)

// watchPeriod is how soon a Watch hears of a change.
const watchPeriod = 100 * time.Millisecond

// health is the gRPC health service. Tokenizers have no say in it: without them requests go by their text.
type health struct {
	healthpb.UnimplementedHealthServer
	router *router.Router
	// stopping is set by Server.Stop.
	stopping atomic.Bool
	// closed ends each Watch, which would otherwise hold up a shutdown.
	closed chan struct{}
}

func (h *health) canPick() bool { return h.router.ReadyFor(&router.Gateway{}) == nil }

func (h *health) status(service string) healthpb.HealthCheckResponse_ServingStatus {
	switch service {
	case "liveness":
		return healthpb.HealthCheckResponse_SERVING
	case "readiness", ServiceName, "":
		if h.stopping.Load() || !h.canPick() {
			return healthpb.HealthCheckResponse_NOT_SERVING
		}
		return healthpb.HealthCheckResponse_SERVING
	}
	return healthpb.HealthCheckResponse_SERVICE_UNKNOWN
}

func (h *health) Check(_ context.Context, request *healthpb.HealthCheckRequest) (*healthpb.HealthCheckResponse, error) {
	now := h.status(request.Service)
	if now == healthpb.HealthCheckResponse_SERVICE_UNKNOWN {
		return nil, status.Errorf(codes.NotFound, "there is no service %.100q: ask for liveness, readiness or %s", request.Service, ServiceName)
	}
	return &healthpb.HealthCheckResponse{Status: now}, nil
}

func (h *health) Watch(request *healthpb.HealthCheckRequest, stream healthpb.Health_WatchServer) error {
	ticker := time.NewTicker(watchPeriod)
	defer ticker.Stop()
	for told := healthpb.HealthCheckResponse_UNKNOWN; ; {
		if now := h.status(request.Service); now != told {
			if err := stream.Send(&healthpb.HealthCheckResponse{Status: now}); err != nil {
				return err
			}
			told = now
		}
		select {
		case <-ticker.C:
		case <-stream.Context().Done():
			return stream.Context().Err()
		case <-h.closed:
			return status.Error(codes.Unavailable, "this process is stopping")
		}
	}
}
