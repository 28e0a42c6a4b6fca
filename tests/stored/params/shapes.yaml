# The convolutions of Autoware's SceneSeg that its Tenstorrent port tunes. Add a file beside this one for your own.
# Each may also have stride, groups, and served: the configuration that your model uses today.
dl5: {height: 80, width: 160, cin: 512, cout: 256, k: 3}
z4: {height: 160, width: 320, cin: 128, cout: 512, k: 3}
dl7: {height: 160, width: 320, cin: 256, cout: 128, k: 3}
dl9: {height: 320, width: 640, cin: 128, cout: 64, k: 3}
mrg: {height: 320, width: 640, cin: 64, cout: 32, k: 3}
dl1: {height: 20, width: 40, cin: 768, cout: 768, k: 3}
dl3: {height: 40, width: 80, cin: 512, cout: 512, k: 3}
z0: {height: 10, width: 20, cin: 1280, cout: 3072, k: 2}
z1: {height: 20, width: 40, cin: 768, cout: 2048, k: 2}
z2: {height: 40, width: 80, cin: 512, cout: 2048, k: 2}
z3p: {height: 80, width: 160, cin: 256, cout: 256, k: 2}
ex2: {height: 160, width: 320, cin: 16, cout: 192, k: 1}
ex3: {height: 80, width: 160, cin: 24, cout: 288, k: 1}
ex4: {height: 40, width: 80, cin: 40, cout: 480, k: 1}
ex6: {height: 20, width: 40, cin: 112, cout: 1344, k: 1}
pr2: {height: 80, width: 160, cin: 96, cout: 64, k: 1}
pr3: {height: 40, width: 80, cin: 144, cout: 64, k: 1}
