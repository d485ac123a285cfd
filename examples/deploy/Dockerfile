FROM python:3.13-slim
WORKDIR /app
# The app's requirements include rollcluster, as a wheel kept in wheels/.
COPY requirements.txt .
COPY wheels/ wheels/
RUN pip install --no-cache-dir wheels/*.whl -r requirements.txt
COPY . .
USER nobody
ENV PORT=8000 ROLLCLUSTER_PROFILE=production ROLLCLUSTER_LOG_FORMAT=json
EXPOSE 8000
# rollcluster is fit to be PID 1. `docker stop` kills after 10 s, so requests get 7.
CMD ["rollcluster", "run", "shop.wsgi:application", "--graceful-timeout", "7"]
