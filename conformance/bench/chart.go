package main

import (
	"flag"
	"fmt"
	"math"
	"os"
	"strings"

	"golang.org/x/text/language"
	"golang.org/x/text/message"
)

var chartFile = flag.String("chart", "", "draw the connection rates in this SVG file")

// A point has the connection rates at one count of policies.
type point struct {
	policies int
	rates
}

func thousands(n int) string { return message.NewPrinter(language.English).Sprint(n) }

func writeChart(file string, points []point) error {
	const left, right, top, bottom = 60, 500, 50, 290
	decades := math.Log10(float64(points[len(points)-1].policies))
	x := func(p point) float64 { return left + (right-left)*math.Log10(float64(p.policies))/decades }
	y := func(rate float64) float64 { return bottom - (bottom-top)*rate }

	var svg strings.Builder
	add := func(format string, args ...any) { fmt.Fprintf(&svg, format+"\n", args...) }
	add(`<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 345" width="640" font-family="sans-serif" font-size="13" fill="#333">`)
	add(`<rect width="640" height="345" fill="#fff"/>`)
	add(`<text x="%d" y="24" font-size="15" font-weight="bold">New connections a second, where 1 is no policy</text>`, left)
	for rate := 0.0; rate <= 1; rate += 0.25 {
		add(`<path d="M%d %.0fH%d" stroke="#ddd"/><text x="%d" y="%.0f" text-anchor="end">%g</text>`, left, y(rate), right, left-10, y(rate)+4, rate)
	}
	for _, p := range points {
		add(`<text x="%.0f" y="%d" text-anchor="middle">%s</text>`, x(p), bottom+20, thousands(p.policies))
	}
	add(`<text x="%d" y="%d" text-anchor="middle">Policies that select the pod</text>`, (left+right)/2, bottom+44)
	line := func(name, colour string, contender int, labelOffset float64) {
		rate := func(p point) float64 { return p.of(contender) }
		var path []string
		for _, p := range points {
			path = append(path, fmt.Sprintf("%.0f,%.1f", x(p), y(rate(p))))
			add(`<circle cx="%.0f" cy="%.1f" r="4" fill="%s"/>`, x(p), y(rate(p)), colour)
		}
		add(`<polyline points="%s" fill="none" stroke="%s" stroke-width="2"/>`, strings.Join(path, " "), colour)
		add(`<text x="%d" y="%.0f" fill="%s">%s</text>`, right+12, y(rate(points[len(points)-1]))+labelOffset, colour, name)
	}
	line("nftables by hand", "#777", nftables, -4)
	line("Latch", "#0b5cad", latch, 12)
	line("kube-router", "#b3470b", kubeRouter, 4)
	add(`</svg>`)
	return os.WriteFile(file, []byte(svg.String()), 0o644)
}
