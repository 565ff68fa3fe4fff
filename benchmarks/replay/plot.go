package replay

import (
	"bytes"
	"fmt"
	"html"
	"math"
)

// The plot's frame, in pixels.
const (
	plotWidth, plotHeight = 760, 420
	plotLeft, plotRight   = 60.0, 570.0
	plotTop, plotBottom   = 45.0, 365.0
)

var plotColours = []string{"#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#666666"}

// Plot draws each rule's p90 TTFT against pace as SVG, with the limit that defines capacity.
func Plot(title string, capacities []Capacity, limitSeconds float64) []byte {
	widest := minPace
	for _, c := range capacities {
		widest = max(widest, c.Pace*1.15)
	}
	tick := math.Exp2(math.Ceil(math.Log2(widest / 8)))
	widest = math.Ceil(widest/tick) * tick
	x := func(pace float64) float64 { return plotLeft + pace/widest*(plotRight-plotLeft) }
	y := func(seconds float64) float64 { return plotBottom - seconds/(2*limitSeconds)*(plotBottom-plotTop) }

	var svg bytes.Buffer
	draw := func(format string, args ...any) { fmt.Fprintf(&svg, format+"\n", args...) }
	label := func(x, y float64, anchor, text string) {
		draw(`<text x="%.1f" y="%.1f" text-anchor="%s">%s</text>`, x, y, anchor, html.EscapeString(text))
	}
	draw(`<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" font-family="sans-serif" font-size="13" fill="#222">`, plotWidth, plotHeight)
	draw(`<rect width="100%%" height="100%%" fill="white"/>`)
	draw(`<clipPath id="frame"><rect x="%g" y="%g" width="%g" height="%g"/></clipPath>`, plotLeft, plotTop, plotRight-plotLeft, plotBottom-plotTop)
	label(plotLeft, 25, "start", title)
	for i := range 5 {
		seconds := float64(i) * limitSeconds / 2
		style := `stroke="#ddd"`
		if i == 2 {
			style = `stroke="#222" stroke-dasharray="5 4"`
		}
		draw(`<path d="M%g %.1fH%g" %s/>`, plotLeft, y(seconds), plotRight, style)
		label(plotLeft-8, y(seconds)+4, "end", fmt.Sprintf("%g s", seconds))
	}
	for pace := 0.0; pace <= widest; pace += tick {
		label(x(pace), plotBottom+18, "middle", fmt.Sprintf("%g×", pace))
	}
	label((plotLeft+plotRight)/2, plotBottom+42, "middle", "Pace, relative to the recording")

	label(plotRight+20, plotTop+4, "start", fmt.Sprintf("Capacity at %g s", limitSeconds))
	for i, c := range capacities {
		colour := plotColours[i%len(plotColours)]
		var points []byte
		for _, r := range c.Curve {
			points = fmt.Appendf(points, "%.1f,%.1f ", x(r.Pace), y(r.TTFTP90))
		}
		draw(`<polyline points="%s" fill="none" stroke="%s" stroke-width="2.5" clip-path="url(#frame)"/>`, bytes.TrimSpace(points), colour)
		if c.Pace > 0 {
			draw(`<circle cx="%.1f" cy="%.1f" r="4" fill="%s"/>`, x(c.Pace), y(limitSeconds), colour)
		}
		row := plotTop + 30 + 22*float64(i)
		draw(`<path d="M%g %gh18" stroke="%s" stroke-width="3"/>`, plotRight+20, row-4, colour)
		label(plotRight+46, row, "start", c.Rule)
		label(plotWidth-12, row, "end", fmt.Sprintf("%.2f×", c.Pace))
	}
	draw(`</svg>`)
	return svg.Bytes()
}
